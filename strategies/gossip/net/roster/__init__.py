"""Who may take part in a run across organisations: each site's key and card, and the folder of cards."""
