"""What tests the GPU code on a machine with no GPU. It is not installed with the package."""
