"""The frozen suite of `speedrun bench`, and its episodes for tools that call the model themselves."""
