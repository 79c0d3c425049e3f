"""How much a user's file may ask of us. Each is far above ordinary use; docs/data.md lists them."""

ROW_CHARACTERS = 2**24
JSON_DEPTH = 200
# A compressed file may grow to this many times its size, or else to these bytes.
EXPANSION, ALWAYS_EXPANDS_TO = 500, 2**27
SHEET_ROWS = 2**20
CONFIG_BYTES, CONFIG_DEPTH, CONFIG_VALUES = 2**20, 32, 10_000
MEDIA_SECONDS = 6 * 3600
SAMPLE_RATE = 768_000
FRAME_PIXELS = 2**27
#: The bytes of each Parquet row that don't count as expansion.
REPEATED = 2**12
