"""One module for each subcommand of tokenway."""
