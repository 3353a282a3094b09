"""The network compiled for one input shape, to run on the CPU in one native call.

``tracing`` records the modules' forward pass as a ``graph``, ``fusing`` merges batch norms,
activations and sums into its convolutions, and ``lowering`` turns it into the steps of
kernels/cpu/plan/. ``reference`` runs the same graph in plain PyTorch, in float32 or int8.
"""
