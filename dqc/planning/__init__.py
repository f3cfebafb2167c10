"""From what the user asked for (the recipe) to what each layer gets (the plan), and installing those layers."""
