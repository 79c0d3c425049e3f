"""GPU kernels, and the check that each passes before it is used. Whatever calls one also has a way in plain torch."""
