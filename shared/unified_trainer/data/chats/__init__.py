"""From conversations to training examples, through any chat template."""
