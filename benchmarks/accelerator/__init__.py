"""One command for an accelerator. It needs only jaxem and PyTorch."""
