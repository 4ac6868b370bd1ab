"""The search for the detector settings with the best AP at a required frame rate, for `edgeyolo tune`."""
