"""What can be pruned in a network (its decisions), and what each choice costs."""
