"""Files of earlier formats, as current objects. No other package knows that there were any."""
