"""`Model.stateful`: outputs that are carried to inputs from call to call.

`sites` and `rewriting` need a model's nodes. A start from stored plans imports only the others.
"""
