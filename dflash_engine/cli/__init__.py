"""The dflash-engine command: parsing and printing only."""
