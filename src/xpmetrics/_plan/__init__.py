"""From formulas to plans. Nothing here touches data."""
