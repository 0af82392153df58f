"""The inner sum of deformable attention: its plain form, and a kernel for CPUs and for GPUs."""
