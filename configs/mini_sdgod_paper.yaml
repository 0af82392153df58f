# mini with the adapter that the Cauvis paper describes.
base: [mini, paper_adapter]
