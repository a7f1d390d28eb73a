"""What is stored: the schema of each format, the migrations, and the folder of a run."""
