"""The difference codec: an image as what is left of its pixels after a prediction.

Each block of 8 pixels is predicted from one of the dictionary's references or from the row above,
shifted by up to three pixels. What is left, with green taken from red and blue, is packed at each
block's own bit width. 32 pixels decode at once, with no branch.
"""
