"""The versions of the analysis.

A newer version finds more groups. An action list is a list of ratios for one version's groups, and a run's log has one
level for each, so older versions stay available. `config.json` stores its version under "analysis".

1. Convolutions, Linears and embeddings. The data is read without regard to `forward`'s signature.
2. Also nested graphs, matrix products with a weight, recurrent layers, channel shuffles and slices, indexing,
   standardised weights, widths held in attributes, fake quantisation, the parts of an untraceable network, attention
   heads, and sublayers. Samplers, split names, arrays, bit depths and resizing are read as docs/your-model.md says.
"""

FIRST_ANALYSIS = 1
NEWEST_ANALYSIS = 2
