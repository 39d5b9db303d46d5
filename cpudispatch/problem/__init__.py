"""What is to be computed: the nodes, their epilogues and their text form."""
