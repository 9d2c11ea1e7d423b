"""From documents of token ids to rows of one length."""
