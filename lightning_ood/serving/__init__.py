"""The HTTP server. An export carries a copy of this folder, so it imports nothing else of lightning_ood."""
