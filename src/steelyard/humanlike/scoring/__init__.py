"""From both sides' codes to scores. No model is needed."""
