"""From files, folders and the Hub to problems and prompt tokens. Nothing here imports torch. See docs/data.md."""
