"""The text that an edit is fitted on."""
