from portamento.cli import main

main()
