"""Users' tables of questions, in the forms in which people save them."""
