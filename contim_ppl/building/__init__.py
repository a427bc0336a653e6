"""What a rate is built from: clocks, curves, relations, partner rules and terms."""
