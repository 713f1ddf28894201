from secondsite.pruning.heads import feature_array as feature_array  # MOVED
from secondsite.pruning.heads import label_matrix as label_matrix  # MOVED
from secondsite.pruning.heads import masked_logits as masked_logits  # MOVED
from secondsite.pruning.heads import row_slices as row_slices  # MOVED
