"""Classification and regression with the reservoir."""
