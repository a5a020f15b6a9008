"""Where users' arguments enter: each is checked once, here."""
