from manyheads.analysis.inspection import CoreferenceScore, RelationScore  # noqa: F401
