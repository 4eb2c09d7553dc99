"""What every long job needs: threads, progress, warnings and the text of messages."""
