"""What a fitted model answers: draws, scores, effects, regions and forecasts."""
