from isotrain.cli import main

main()
