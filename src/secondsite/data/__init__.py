"""From users' files to sites: of stays, of photographs, of features; and predictions. No torch."""
