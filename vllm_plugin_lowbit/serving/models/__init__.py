"""What single families of models need, one to a file."""
