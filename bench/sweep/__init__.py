"""Each public entry point beside its peer, as a first call in a fresh process."""
