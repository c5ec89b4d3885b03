"""What each report says, as a document."""
