"""The registry of formats, and from paths to one of them. Nothing else imports the formats."""
