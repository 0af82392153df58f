"""Lightning callbacks. The module brings EMA, evaluation and the loss monitor; `fit`, the rest."""
