"""All that is known of each runtime: which plans it runs, how to write for it, and how to check the result."""
