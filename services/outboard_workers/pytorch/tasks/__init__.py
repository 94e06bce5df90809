"""Task models, which take text, pictures or a table's columns, and give answers.

``task.Task`` is what each kind implements, ``heads`` turn its logits into answers, and
``model.TaskModel`` makes it an ordinary model. Only opening a pretrained one imports transformers.
"""
