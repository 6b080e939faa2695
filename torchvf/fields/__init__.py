"""The fields: their shared contract, the estimators, and what the estimators share."""
