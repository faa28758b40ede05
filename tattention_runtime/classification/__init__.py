"""Labels and scores examples, with a checkpoint or an exported model alike."""
