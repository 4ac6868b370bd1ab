"""The layers and blocks that backbones, necks and heads are built from."""
