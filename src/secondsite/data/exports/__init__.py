"""From what a layout has read to sites of stays on their grid."""
