"""What `ws.explain` measures, and how it is shown: as text, and as a page with a picture."""
