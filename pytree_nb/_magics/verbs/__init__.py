"""What each verb does, once its line has been parsed."""
