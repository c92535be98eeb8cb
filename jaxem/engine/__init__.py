"""The reduction, the M-steps and the driver. Nothing here names a model or a family."""
