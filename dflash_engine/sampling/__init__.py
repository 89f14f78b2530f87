"""Temperature, filters, penalties and seeded draws."""
