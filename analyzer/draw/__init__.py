"""A Graph and its labels become a picture. Nothing here knows of plans.

boxes (what to show) -> links (join them up) -> focus (keep a part) -> repeats (fold) -> dot -> drawing (Graphviz)
"""
