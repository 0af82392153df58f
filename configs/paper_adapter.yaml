# The adapter as the Cauvis paper describes it, in place of the one that the published code runs.
# Add it to a complete config: --config dn_detr --config on_dinov2 --config paper_adapter
model:
  backbone:
    init_args:
      adapter:
        class_path: cauvis_lit.backbone.Cauvis
        init_args:
          prompts: 100
          prompt_std: 1.0
          projections: qkv
          svd: soft
          svd_threshold: 0.5
          branch_input: R+X
          activation: sigmoid
          filter: high_2d
          filter_cutoff: 0.2
