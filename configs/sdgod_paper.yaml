# sdgod with the adapter that the Cauvis paper describes, in place of the one that its code runs.
base: [sdgod, paper_adapter]
