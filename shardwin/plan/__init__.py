"""Which windows there are, which of them an epoch draws, and how `memory` is divided. No feature is read here."""
