"""How a model writes its turns, as its chat template shows it. Serving and training share this."""
